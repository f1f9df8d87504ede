"""Prints the name in each event of one namespace's ConfigMaps, with the simplest loop that the official client allows."""

import os

from kubernetes import client, config, watch


def main() -> None:
    config.load_kube_config(os.environ["KUBECONFIG"])
    for event in watch.Watch().stream(client.CoreV1Api().list_namespaced_config_map, os.environ["NAMESPACE"]):
        print(event["type"], event["object"].metadata.name, flush=True)


if __name__ == "__main__":
    main()
