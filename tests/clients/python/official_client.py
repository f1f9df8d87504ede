"""Caches the ConfigMaps in $NAMESPACE with the official client's informer.

Prints the cache as one line of JSON after the first list and whenever it changes.
"""

import json
import logging
import os
import time

from kubernetes import client, config
from kubernetes.informer import SharedInformer

POLL_SECONDS = 0.05


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    config.load_kube_config()
    informer = SharedInformer(client.CoreV1Api().list_namespaced_config_map, namespace=os.environ["NAMESPACE"])
    informer.start()
    # The informer has no public way to tell that its first list is done.
    while informer._resource_version is None:
        time.sleep(POLL_SECONDS)

    printed = None
    while True:
        values = {item.metadata.name: (item.data or {}).get("v", "") for item in informer.cache.list()}
        if values != printed:
            print(json.dumps({"cache": values}, separators=(",", ":")), flush=True)
            printed = values
        time.sleep(POLL_SECONDS)


if __name__ == "__main__":
    main()
