// Caches the ConfigMaps in $NAMESPACE with @kubernetes/client-node's informer, and prints the cache
// as one line of JSON after the first list and whenever it changes.

import { CoreV1Api, KubeConfig, makeInformer } from "@kubernetes/client-node";

const namespace = process.env.NAMESPACE;
if (!namespace) throw new Error("NAMESPACE is not set");

const config = new KubeConfig();
config.loadFromDefault();
const api = config.makeApiClient(CoreV1Api);

let listed = false;
const informer = makeInformer(config, `/api/v1/namespaces/${namespace}/configmaps`, async () => {
  const list = await api.listNamespacedConfigMap({ namespace });
  listed = true;
  return list;
});

// The informer stops at any error but a 410. The library's example starts it again after 5 seconds.
informer.on("error", (error) => {
  console.error(error);
  setTimeout(() => informer.start(), 5000);
});

let printed = "";
setInterval(() => {
  const cache = Object.fromEntries(informer.list().map((item) => [item.metadata?.name, item.data?.v ?? ""]));
  const line = JSON.stringify({ cache });
  if (listed && line !== printed) {
    console.log(line);
    printed = line;
  }
}, 50);

await informer.start();
