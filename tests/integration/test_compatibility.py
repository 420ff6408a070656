"""What was written against an earlier release keeps working."""

import asyncio
import sys

from pdserve.contract.revision import REVISION
from tests.support import surface
from tests.support.cluster import text, until
from tests.support.paths import DATA, ROOT
from tests.support.placing import first_worker

NAMES = DATA / "public-names.txt"


async def test_the_list_of_public_names_is_todays():
    released, current = set(NAMES.read_text().splitlines()), set(await surface.names())
    assert not released - current, "users may depend on these names"
    assert not current - released, "add these to the list: python -m tests.support.surface >> " + str(NAMES)


async def test_the_example_router_works_as_a_program(pair):
    line = (ROOT / "examples/own_router.py", pair.prefill.address, pair.decode.address, "say: hi")
    program = await asyncio.create_subprocess_exec(sys.executable, *line, stdout=asyncio.subprocess.PIPE)
    assert (await program.communicate())[0].split() == [b"hi"]


async def test_a_router_leaves_out_a_worker_that_is_too_old_and_says_why(cluster):
    old, new = await cluster.worker("prefill"), await cluster.worker("prefill")
    old.state.info.contract_revision, old.state.info.version = REVISION - 1, "0.1.0"
    await cluster.worker("decode")
    pool = (await cluster.add_router()).router.pool
    await cluster.joined(new, cluster.decode)
    await until(lambda: "too old" in pool.connections[0].problem)
    assert (
        pool.left_out(pool.connections[0])
        == "its release, 0.1.0, is too old for this router: upgrade workers before routers"
    )
    for _ in range(4):
        assert first_worker(await cluster.client.complete(text())) == new.id
