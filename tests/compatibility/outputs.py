"""The JSON that fleetwatch prints, serves and posts after the night, as paths and types."""

import asyncio
from collections import defaultdict

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

XID = "[ 812.301] NVRM: Xid (PCI:0002:00:00): 79, pid=4242, GPU has fallen off the bus.\n"

BY_CHANCE = (
    "events <machine.evicted>.evidence.at",  # if the cloud's log shows it before a listing does
    *(f"{command} .events[]" for command in ("hosts", "sweep", "wait")),  # if one comes meanwhile
)


async def collect(night, empty_database):
    """By path, such as `status .machines[].name`: the JSON types that were seen there."""
    types = defaultdict(set)
    documents = await _serve(night, types)
    await _beside_the_daemon(night)
    await night.kill()  # early, since its probes are most of the cost
    await _alone(night, empty_database)
    documents |= night.printed | {"webhook": night.webhook.messages}
    for source, found in documents.items():
        for document in found:
            _note(types, f"{source} ", document)
    return {path: types[path] for path in types if not path.startswith(BY_CHANCE)}


async def _serve(night, types):
    machine_id = night.lab.vms["parked"].id
    routes = {
        "/healthz": "",
        "/api/v1/fleets": "",
        "/api/v1/machines": "",
        "/api/v1/machines/": machine_id,
        "/api/v1/machines/none": "",
        "/api/v1/timeline": f"?id={machine_id}",
        "/api/v1/workers/head": "",
        "/api/v1/workers/held": "",
        "/api/v1/workers/none": "",
    }
    documents = {}
    async with aiohttp.ClientSession(f"http://127.0.0.1:{night.port}") as session:
        for route, rest in routes.items():
            async with session.get(route + rest) as reply:
                documents[f"GET {route} {reply.status}"] = [await reply.json()]
        async with session.get("/metrics") as reply:
            families = list(text_string_to_metric_families(await reply.text()))
    for family in families:
        for sample in family.samples:
            types[f"metric {sample.name}{{{','.join(sorted(sample.labels))}}}"].add(family.type)
    return documents


async def _beside_the_daemon(night):
    ask = night.ask
    await asyncio.gather(
        ask("status"),
        ask("job status", "llm"),
        ask("hosts", "tiles"),
        ask("wait", "train", "--min", "2"),
    )
    await asyncio.gather(ask("down", "ordered"), ask("job stop", "llm"))
    await asyncio.gather(ask("up", "ordered"), ask("job start", "llm"))


async def _alone(night, empty_database):
    lab, ask = night.lab, night.ask
    log = night.fleetwatch.folder / "kern.log"
    log.write_text(XID)
    login = ("--user", lab.ssh_user, "--port", lab.ssh_port, "--key", lab.ssh_key)
    await asyncio.gather(
        ask("report"),
        ask("why", "evicted"),
        ask("why", "parked", "--offline"),
        ask("why", "member", "--offline"),
        ask("events"),
        ask("inspect", log),
        ask("check", lab.vms["held"].private_address, *login),
        ask("exec", "head", "--", "echo", "hello"),
        ask("job logs", "llm"),
        ask("doctor"),
        ask("sweep", "--config", "missing.toml"),
    )
    await ask("sweep", "--no-wait")
    await ask("release", "held")
    night.configure(empty_database)
    await ask("store copy")


def _note(types, path, value):
    match value:
        case dict():
            if path == "events ":  # each kind has its own evidence
                path += f"<{value['event']}>"
            elif "seq" in value:  # which events another document holds depends on timing
                value = {key: {} if key == "evidence" else value[key] for key in value}
            for key, member in value.items():
                _note(types, f"{path}.{key}", member)
        case list():
            for item in value:
                _note(types, f"{path}[]", item)
    types[path.strip()].add(_TYPES[type(value)])


_TYPES = {
    dict: "object",
    list: "array",
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    type(None): "null",
}


def dumps(types):
    return "".join(f"{path}: {' | '.join(sorted(types[path]))}\n" for path in sorted(types))


def loads(text):
    lines = (line.rsplit(": ", 1) for line in text.splitlines())
    return {path: set(names.split(" | ")) for path, names in lines}


def breaks(released, today):
    """A field that was null all night may be of any type."""
    found = []
    for path, types in released.items():
        if path not in today:
            found.append(f"{path} is gone")
        elif (filled := types - {"null"}) and filled != today[path] - {"null"}:
            found.append(f"{path} was {sorted(types)} and is now {sorted(today[path])}")
    return found
