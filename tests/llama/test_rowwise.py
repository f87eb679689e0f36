import numpy as np

from fitserve.llama.context import Context
from fitserve.llama.model import Model
from tests.support.engine import plan_for
from tests.support.generated_models import tiny_model


def test_the_switch_changes_the_kernels_of_small_batches_alone_and_not_the_answer(tmp_path):
    settings = plan_for(tiny_model(tmp_path, "dense"), type_k="f32", type_v="f32")

    def logits(rows, rowwise_batch):
        context.rowwise_batch = rowwise_batch
        context.clear()
        context.batch.clear()
        context.batch.add(0, 0, range(rows), rows)
        context.decode()
        return context.logits(rows).copy()

    with Model(settings) as model, Context(model, settings) as context:
        # Other kernels sum in another order, which shows in the last digits.
        assert 0 < np.abs(logits(4, 5) - logits(4, 1)).max() < 1e-4
        assert np.array_equal(logits(8, 5), logits(8, 1))
