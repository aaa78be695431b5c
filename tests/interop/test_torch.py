import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import joblib
import ml_dtypes
import numpy as np
import pytest
import torch

import shmarray as sa
from tests.support import program

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def raw(tensor):
    return bytes(tensor.untyped_storage())


def test_tensors_of_every_dtype_reach_another_process(peer):
    kinds = {dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype) and "q" not in str(dtype)}
    tensors = {str(dtype): torch.arange(32, dtype=torch.uint8).view(dtype) for dtype in kinds}
    twins = [sa.share(tensors, name="all"), *(sa.share(tensor, name=name) for name, tensor in tensors.items())]
    peer("import torch, warnings; warnings.simplefilter('ignore'); all_of = sa.attach('all')")
    for name, tensor in tensors.items():
        for way in (f"all_of[{name!r}]", f"sa.attach({name!r})"):
            seen = peer(f"str((t := {way}).dtype), tuple(t.shape), bytes(t.untyped_storage()), sa.is_shared(t)")
            assert seen == (name, tensor.shape, raw(tensor), True)
    peer("all_of['torch.float32'].fill_(2).numel()")
    assert twins[0]["torch.float32"].tolist() == [2] * 8


def test_a_bare_tensor_is_an_array_with_only_its_own_elements():
    source = torch.arange(2400.0).reshape(100, 2, 3, 4)
    twin = sa.share(source[5, :, ::2], dims=("a", "b", "c"))
    info = sa.info(twin)
    assert (info.type, info.shape, info.dtype, info.nbytes) == ("torch.Tensor", (2, 2, 4), "f4", 64)
    assert torch.equal(twin, source[5, :, ::2])
    assert sa.share(source.to(memory_format=torch.channels_last)).is_contiguous(memory_format=torch.channels_last)
    assert sa.share(twin, name="x").data_ptr() == sa.attach("x").data_ptr() == twin.data_ptr()
    source.resize_(5000)
    for special in (torch.tensor(3), torch.empty(0, 2), torch.ones(1).expand(3), torch.tensor([1j]).conj()):
        twin = sa.share(special, name="y", replace=True)
        assert torch.equal(sa.attach("y"), special)


def tied_model():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 9))
    model[2].weight = model[0].weight
    return model.eval()


def test_a_module_keeps_its_tied_weights_and_trains_in_shared_memory(peer):
    model, tokens = tied_model(), torch.arange(3)
    twin = sa.share(model, name="model")
    assert twin[2].weight is twin[0].weight
    assert all(type(p) is torch.nn.Parameter and p.requires_grad for p in twin.parameters())
    assert torch.equal(twin(tokens), model(tokens))
    assert sa.info("model").nbytes == 4 * (36 + 9 + 4 * 4) + 8
    peer("import torch; m = sa.attach('model'); m(torch.arange(3)).sum().backward()")
    peer("torch.optim.SGD(m.parameters(), lr=1).step()")
    assert twin.share_memory()(tokens).tolist() == peer("m(torch.arange(3)).tolist()") != model(tokens).tolist()


def test_a_state_dict_keeps_its_ties_and_each_tensor_has_its_own_storage():
    twin = sa.share(tied_model().state_dict())
    assert twin["0.weight"].data_ptr() == twin["2.weight"].data_ptr()
    assert twin["2.bias"].untyped_storage().nbytes() == 36
    tied_model().load_state_dict(twin, assign=True)
    file = io.BytesIO()
    torch.save(twin, file)
    for values in (torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(twin), pickle.loads(pickle.dumps(twin))):
        assert torch.equal(values["2.bias"], twin["2.bias"])
        assert not sa.is_shared(values["2.bias"])


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_sparse_csc,
        lambda t: t.to_sparse_bsr(2),
        lambda t: torch.quantize_per_tensor(t, 0.5, 0, torch.qint8),
    ],
)
def test_sparse_and_quantized_tensors_are_shared_and_freed(convert):
    source = convert(torch.eye(4))
    twin = sa.share(source, name="x")
    for arrived in (sa.attach("x"), pickle.loads(ForkingPickler.dumps(twin))):
        assert (arrived.layout, arrived.dtype, sa.is_shared(arrived)) == (source.layout, source.dtype, True)
        assert torch.equal(arrived.dequantize() if source.is_quantized else arrived.to_dense(), torch.eye(4))
    del twin, arrived
    assert not sa.exists("x")


@pytest.mark.parametrize("dtype", ["float32", "bool", "complex64", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_as_tensor_and_as_array_never_copy(dtype):
    array = sa.zeros((4, 3), dtype, name="x")[1:, ::2]
    tensor = sa.torch.as_tensor(array)
    assert (tensor.dtype, tensor.data_ptr(), tensor.stride()) == (getattr(torch, dtype), array.ctypes.data, (3, 2))
    assert sa.torch.as_array(tensor).__array_interface__ == array.__array_interface__
    del array
    assert sa.info(tensor).name == "x"


def test_as_tensor_and_as_array_take_private_memory_and_refuse_what_has_no_view():
    tensor = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    array = sa.torch.as_array(tensor)
    array[0] = 3
    assert (array.dtype, tensor[0], sa.torch.as_tensor(array).data_ptr()) == (ml_dtypes.bfloat16, 3, tensor.data_ptr())
    with pytest.raises(ValueError, match="strides"):
        sa.torch.as_tensor(np.ones(3)[::-1])
    with pytest.raises(TypeError, match=">f4"):
        sa.torch.as_tensor(np.ones(3, ">f4"))
    with pytest.raises(ValueError, match="dense"):
        sa.torch.as_array(torch.eye(2).to_sparse())


def test_a_write_to_a_read_only_tensor_stays_private():
    array, twin = sa.zeros(2, name="array"), sa.share([torch.zeros(2)], name="list")
    flagged = array.view()
    flagged.flags.writeable = False
    for tensor in (sa.torch.as_tensor(sa.attach("array", mode="r")), sa.attach("list", mode="r")[0]):
        assert tensor.add_(1)[0] == 1
    assert sa.torch.as_tensor(flagged).add_(1)[0] == 1
    assert (array[0], twin[0][0]) == (0, 0)


def test_torchs_pickler_sends_a_modified_copy_by_value_and_moves_nothing():
    held = sa.share(torch.zeros(2), name="x")
    private = sa.attach("x", mode="c").add_(1)
    address = private.data_ptr()
    assert pickle.loads(ForkingPickler.dumps(private)).tolist() == [1, 1]
    assert (private.data_ptr(), held[0]) == (address, 0)


def test_a_row_in_a_shared_list_brings_only_its_own_elements():
    rows = sa.SharedList((row, index) for index, row in enumerate(torch.arange(10_000.0).reshape(100, 100)))
    assert (rows[3][0][0], rows[3][1], sa.info(rows).nbytes < 100_000) == (300, 3, True)


def test_a_dlpack_consumer_keeps_the_segment_alive():
    tensor = torch.from_dlpack(sa.full(2, 5, name="x"))
    array = np.from_dlpack(tensor)
    del tensor
    assert (sa.exists("x"), array[0]) == (True, 5)
    del array
    assert not sa.exists("x")


def test_joblib_passes_tensors_by_reference():
    tensor, new_dtype = sa.share([torch.zeros(2, 3), torch.zeros(2, dtype=torch.uint16)])
    assert joblib.Parallel(2)([joblib.delayed(sa.is_shared)(new_dtype)]) == [True]
    rows = joblib.Parallel(2)(joblib.delayed(lambda row: row.add_(1))(row) for row in tensor)
    joblib.externals.loky.get_reusable_executor().shutdown()
    assert (tensor.sum(), rows[1].data_ptr()) == (6, tensor[1].data_ptr())


@pytest.mark.parametrize(("first", "method"), [("torch", "fork"), ("shmarray", "spawn")])
def test_tensors_cross_by_reference_whichever_was_imported_first(first, method):
    assert program("with_torch.py", first, method) == "by reference"


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, lambda tensor: tensor.numpy()])
def test_a_stray_write_in_mode_r_is_not_seen_by_the_next_attach(wrap):
    def tensor(obj):
        return sa.torch.as_tensor(obj) if isinstance(obj, np.ndarray) else obj

    held = sa.share(wrap(torch.zeros(10_000)), name="weights")
    spoiled = tensor(sa.attach("weights", mode="r"))
    spoiled[5000] = 1
    tensor(held)[5001] = 2
    assert tensor(sa.attach("weights", mode="r"))[5000:5002].tolist() == [0, 2] and spoiled[5000] == 1


@pytest.mark.parametrize("batch_size", [[], [1_000_000]])
def test_a_tensordict_is_shared_by_its_keys_and_not_its_rows(batch_size):
    tensordict = pytest.importorskip("tensordict")
    steps = tensordict.TensorDict(
        {"reward": torch.ones(batch_size), "next": {"done": torch.zeros(batch_size)}}, batch_size
    )
    shared = sa.share(steps, name="steps")
    sa.attach("steps")["next", "done"].add_(1)
    assert sa.info("steps").keys == ("reward", "next") and (shared["next", "done"] == 1).all()
