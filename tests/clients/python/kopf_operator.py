"""A kopf operator that keeps an index of the ConfigMaps in $NAMESPACE and writes nothing.

Prints the index as one line of JSON after each event. kopf has no hook for the end of a list, and an
empty namespace causes no event, so the empty index is also printed at startup.
"""

import json
import os
from typing import Any

import kopf


def report(index: kopf.Index[str, str]) -> None:
    cache = {name: value for name, store in index.items() for value in store}
    print(json.dumps({"cache": cache}, separators=(",", ":")), flush=True)


@kopf.index("v1", "configmaps")
async def values(body: kopf.Body, **_: Any) -> dict[str, str]:
    return {body["metadata"]["name"]: body.get("data", {}).get("v", "")}


@kopf.on.startup()
async def configure(settings: kopf.OperatorSettings, **indices: Any) -> None:
    settings.posting.enabled = False
    settings.scanning.disabled = True
    report(indices["values"])


@kopf.on.event("v1", "configmaps")
async def changed(**indices: Any) -> None:
    report(indices["values"])


if __name__ == "__main__":
    kopf.configure()
    kopf.run(standalone=True, namespaces=[os.environ["NAMESPACE"]])
