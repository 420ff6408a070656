"""Requests that name a picture by its id, for a cluster of scripted workers."""

from scripts.samples import part, user


def body(source, uuid="a", **fields):
    item = {"type": "image_url", "image_url": None} if source is None else part("image", source)
    return {"messages": user("Hi", {**item, "uuid": uuid}), **fields}


async def said(cluster, *arguments, headers=None, **fields):
    return (await cluster.ask(body(*arguments, **fields), headers=headers))["choices"][0]["text"]


def on(worker):
    return {"x-prefiller-host-port": worker.address}


def forget(*workers):
    for worker in workers:
        worker.server.prompts.files.files.clear()


async def is_a_miss(cluster):
    return (await cluster.refusal(body(None)))["media_ids"] == ["a"]


def believes_all(router):
    return not any(worker.is_reported for worker in router.router.pool.workers())


async def restart(cluster, *workers):
    """Returns the new workers, which have the old ones' addresses."""
    started = []
    for worker in workers:
        await worker.kill()
        role = worker.config.engine.role
        getattr(cluster, f"{role}s").remove(worker)
        started.append(await cluster.worker(role, port=worker.config.port))
    return started
