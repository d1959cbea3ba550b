"""What can be tried of other devices on a CPU. tests/cuda has the rest."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from pyro_stable import rnn
from pyro_stable.rnn import truncation
from tests.support.assertions import assert_same


def test_helpers_follow_their_inputs_and_not_the_default_device():
    gru, x = rnn.truncate(nn.GRU(2, 3, bidirectional=True), 2), torch.randn(5, 2)
    packed, one_way = pack_sequence([x, x[:3]]), nn.GRU(2, 3).eval()
    expected = gru(packed)[0].data, rnn.gradient_by_lag(one_way, x)
    with torch.device("meta"):
        assert_same((gru(packed)[0].data, rnn.gradient_by_lag(one_way, x)), expected)
    assert torch.backends.cudnn.enabled


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_weights_in_one_buffer_give_the_same_gradient(kind):
    weights = kind(2, 3, num_layers=2).all_weights[1]
    copies = truncation._in_one_buffer(weights)
    assert len({copy.untyped_storage().data_ptr() for copy in copies}) == 1
    assert copies[0].storage_offset() == 0
    assert_same(
        torch.autograd.grad(sum(c.square().sum() for c in copies), weights),
        [2 * w for w in weights],
    )
