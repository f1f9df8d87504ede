import io.fabric8.kubernetes.api.model.ConfigMap;
import io.fabric8.kubernetes.client.KubernetesClient;
import io.fabric8.kubernetes.client.KubernetesClientBuilder;
import io.fabric8.kubernetes.client.informers.SharedIndexInformer;
import java.util.Map;
import java.util.Objects;
import java.util.TreeMap;

/**
 * Caches the ConfigMaps in $NAMESPACE with fabric8's informer, and prints the cache as one line of
 * JSON after the first list and whenever it changes. Exits with an error if the informer gives up.
 */
final class Informer {
  private Informer() {}

  public static void main(String[] arguments) throws InterruptedException {
    String namespace = Objects.requireNonNull(System.getenv("NAMESPACE"), "NAMESPACE is not set");
    try (KubernetesClient client = new KubernetesClientBuilder().build();
        SharedIndexInformer<ConfigMap> informer = client.configMaps().inNamespace(namespace).inform()) {
      var stopped = informer.stopped().toCompletableFuture();
      Map<String, String> printed = null;
      while (!stopped.isDone()) {
        Map<String, String> values = new TreeMap<>();
        for (ConfigMap item : informer.getStore().list()) {
          values.put(item.getMetadata().getName(), item.getData().getOrDefault("v", ""));
        }
        if (!values.equals(printed)) {
          System.out.println(client.getKubernetesSerialization().asJson(Map.of("cache", values)));
          printed = values;
        }
        Thread.sleep(50);
      }
      stopped.join();
    }
  }
}
