"""Runs the real kubeadm, with the folder of its --config file in place of /etc/kubernetes."""

import json
import os
import sys
import tempfile
from pathlib import Path

from common import TOOLS, advertised, own_localhost, reachable, read_yaml, run


def kubeadm(arguments: list[str], scratch: Path) -> None:
    position = arguments.index("--config") + 1
    config = Path(arguments[position])
    folder = config.parent
    phase = arguments[2] if arguments[:2] == ["init", "phase"] else arguments[0]
    documents = {document["kind"]: document for document in read_yaml(config)}
    init = documents["InitConfiguration"]
    cluster = documents["ClusterConfiguration"]

    address = init["localAPIEndpoint"]["advertiseAddress"]
    init["localAPIEndpoint"]["advertiseAddress"] = advertised(address)
    init["nodeRegistration"] = {"name": folder.name, "criSocket": f"unix://{scratch}/none"}
    if phase in ("certs", "kubeconfig"):
        cluster["certificatesDir"] = str(folder / "pki")
        # The names that kubeadm would add by itself on a real machine.
        cluster.setdefault("apiServer", {}).setdefault("certSANs", []).append(address)
        cluster["etcd"]["local"]["serverCertSANs"] = [address, own_localhost(address)]
    elif phase in ("etcd", "control-plane"):
        # Only a dry run can write manifests to another folder.
        os.environ["KUBEADM_INIT_DRYRUN_DIR"] = str(scratch)
        arguments.append("--dry-run")
    elif phase != "upload-config":
        sys.exit(f"no stand-in for kubeadm {' '.join(arguments)}")

    arguments[position] = str(scratch / "config")
    (scratch / "config").write_text("\n---\n".join(map(json.dumps, documents.values())))
    print(reachable(run(TOOLS / "kubeadm", *arguments)), end="")
    for manifest in scratch.rglob("*.yaml"):
        manifest.write_text(reachable(manifest.read_text()))
        manifest.replace(folder / "manifests" / manifest.name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        kubeadm(sys.argv[1:], Path(directory))
