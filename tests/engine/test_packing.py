from fitserve.engine.packing import Unpacked


def batches(lengths, size):
    waiting, found = Unpacked(lengths), []
    while waiting:
        found.append(batch := [])
        while (place := waiting.take(sum(batch), size)) is not None:
            batch.append(lengths[place])
    return found


def test_passages_end_on_the_edges_of_tiles_where_they_can():
    assert batches([61, 40, 50, 24, 14, 32, 32], 128) == [[50, 14, 40, 24], [32, 32, 61]]


def test_a_passage_longer_than_the_batch_goes_alone():
    assert batches([10, 400, 10], 128) == [[400], [10, 10]]
