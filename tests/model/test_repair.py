from pydantic import TypeAdapter

from fleetwatch.model.repair import Block, BlockCode


def test_a_block_that_a_later_release_stored_still_loads():
    block = TypeAdapter(Block).validate_json('{"code": "not_invented_yet", "reason": "why"}')
    assert block == Block(BlockCode.OTHER, "why")
