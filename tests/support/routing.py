"""Makes one run of a mixture of experts follow another's choices, so that their logits can be compared.

Where two experts nearly tie, rounding sends a token to one or the other, and all later logits differ. So the
second run takes the first one's experts, and records how far they were from being its own choice.
"""

import ctypes
import re
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_void_p
from unittest.mock import patch

import numpy as np

from fitserve.llama.bindings.library import bind, native
from fitserve.llama.measuring.graph import Tensor

_Observer = ctypes.CFUNCTYPE(c_bool, c_void_p, c_bool, c_void_p)
_LOGITS = re.compile(r"ffn_moe_logits(_biased)?-\d+")
_RANKING = re.compile(r"ffn_moe_argsort-\d+")


class Routing:
    def __init__(self, experts_used):
        self._used = experts_used
        self._rankings = []

    def recorded(self):
        return self._observed(lambda ranking, _: self._rankings.append(ranking.copy()))

    @contextmanager
    def followed(self):
        """Yields a list with an entry for each choice: the most by which an expert that was left out beat
        one that was taken, as a share of the spread of the router's logits."""
        rankings, regrets = self._rankings[::-1], []

        def follow(ranking, logits):
            ranking[:] = rankings.pop()
            taken, others = np.split(np.take_along_axis(logits, ranking, -1), [self._used], -1)
            regrets.extend((others.max(-1) - taken.min(-1)) / logits.std())

        with self._observed(follow):
            yield regrets
        assert not rankings

    @contextmanager
    def _observed(self, on_ranking):
        """For the contexts that are made meanwhile."""
        logits, defaults = None, native.llama_context_default_params

        @_Observer
        def observe(tensor, is_question, _):
            nonlocal logits
            name = bind("ggml_get_name", c_char_p, c_void_p)(tensor).decode()
            if is_question:
                return bool(_LOGITS.fullmatch(name) or _RANKING.fullmatch(name))
            if _RANKING.fullmatch(name):
                on_ranking(_values(tensor, ctypes.c_int32), logits)
            else:
                logits = _values(tensor, ctypes.c_float).copy()
            return True

        def observing():
            params = defaults()
            params.cb_eval = ctypes.cast(observe, type(params.cb_eval))
            return params

        with patch.object(native, "llama_context_default_params", observing):
            yield


def _values(tensor, kind):
    data = bind("ggml_get_data", ctypes.POINTER(kind), c_void_p)(tensor)
    return np.ctypeslib.as_array(data, Tensor(tensor).shape[-2:])
