"""Torch modules as weights: casts, ties, the meta device and inference mode."""

import weakref

import pytest
import safetensors.torch
import torch
from processes import command
from torch import nn

import rlshm

LOADS = pytest.mark.parametrize("load", ["pull", "bind"])


@pytest.fixture
def weights(service):
    return rlshm.attach("test", framework="torch").weights("policy")


class Policy(nn.Module):
    _keep_in_fp32_modules = ("router",)

    def __init__(self):
        super().__init__()
        self.embedding, self.memory = nn.Embedding(7, 4), nn.GRU(4, 4)
        self.router, self.norm, self.head = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 7, bias=False)
        self.head.weight = self.embedding.weight
        self.norm._keep_in_fp32_modules_strict = {"no*.bias"}
        self.register_buffer("phase", torch.randn(4, dtype=torch.complex64), persistent=False)
        self.router.register_buffer("shift", torch.randn(4), persistent=False)
        self.eval()

    def forward(self, tokens):
        hidden = self.memory(self.embedding(tokens))[0]
        return self.head(self.norm(self.router(hidden) + self.router.shift) * self.phase.imag)


def on_meta(make=Policy):
    with torch.device("meta"):
        return make()


def assert_same_output(a, b):
    assert torch.equal(a(torch.arange(5)), b(torch.arange(5)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cast_changes_only_the_parameters_that_may_change(weights, dtype):
    trained = Policy()
    trained.wide = nn.Parameter(torch.ones(2, dtype=torch.float64))
    trained.packed = nn.Parameter(torch.ones(2).to(torch.float8_e5m2), requires_grad=False)
    weights.publish(trained, dtype=dtype)
    view = weights.view()
    kept = {key for key, value in trained.state_dict().items() if view[key].dtype == value.dtype}
    statistics = {f"norm.{name}" for name, _ in trained.norm.named_buffers()}
    assert kept == {"packed", "router.weight", "router.bias", "norm.bias"} | statistics
    assert (
        view["wide"].dtype == dtype and view["head.weight"].data_ptr() == view["embedding.weight"].data_ptr()
    )
    weights.publish(trained.state_dict(), dtype=dtype)
    assert (weights.view()["packed"].dtype, weights.view()["router.bias"].dtype) == (torch.float8_e5m2, dtype)


def test_bind_copies_the_parameters_of_another_type(weights):
    trained, narrow, mixed = Policy(), Policy(), Policy()
    for parameter in [*narrow.parameters(), *mixed.memory.parameters()]:
        parameter.data = parameter.data.bfloat16()
    weights.publish(trained, dtype=torch.bfloat16)
    for generator in narrow, mixed:
        types = [each.dtype for each in generator.parameters()]
        weights.bind(generator)
        assert [each.dtype for each in generator.parameters()] == types
        for ours, theirs in zip(generator.parameters(), trained.parameters(), strict=True):
            assert torch.equal(ours.bfloat16(), theirs.bfloat16())
    assert torch.equal(mixed.router.weight, trained.router.weight)


@LOADS
def test_a_tied_version_does_not_tie_a_model(weights, load):
    trained, generator = Policy(), Policy()
    generator.head.weight = nn.Parameter(torch.zeros(7, 4))
    weights.publish(trained)
    weights.bind(generator)
    trained.head.weight = nn.Parameter(torch.ones(7, 4))
    weights.publish(trained)
    getattr(weights, load)(generator)
    torch.testing.assert_close(generator.state_dict(), trained.state_dict(), rtol=0, atol=0)


@LOADS
def test_a_meta_model_is_materialized(boot, load):
    boot()
    job, trained, generator = rlshm.attach("test"), Policy(), on_meta()
    weights = job.weights("policy")
    weights.publish(nn.DataParallel(trained))
    job.restore(job.checkpoint())
    generator.router.bias.requires_grad_(False)
    for _ in range(2):
        getattr(weights, load)(generator)
        assert_same_output(generator, trained)
    assert generator.head.weight is generator.embedding.weight and not generator.router.bias.requires_grad
    assert generator.state_dict().keys() == trained.state_dict().keys()


@LOADS
def test_a_meta_model_that_cannot_be_filled_stays_as_it_was(weights, load):
    weights.publish(Policy().state_dict())
    generator = on_meta()
    with pytest.raises(rlshm.SchemaError, match=r"no field phase.*published from a module"):
        getattr(weights, load)(generator)
    assert all(each.is_meta for each in [*generator.parameters(), *generator.buffers()])


def test_the_store_fills_a_meta_model(job):
    trained = nn.Linear(3, 2)
    job.put("key", trained.state_dict())
    assert torch.equal(job.get("key", into=on_meta(lambda: nn.Linear(3, 2))).weight, trained.weight)


@LOADS
def test_non_persistent_buffers_are_hidden_from_everything_else(weights, load, tmp_path):
    trained, generator = Policy(), Policy()
    trained.register_buffer("sparse", torch.eye(2).to_sparse(), persistent=False)
    generator.router.shift = shift = torch.zeros(9)
    weights.publish(trained)
    getattr(weights, load)(generator)
    assert (
        generator.router.shift is shift
        and not shift.any()
        and not torch.equal(generator.phase, trained.phase)
    )
    assert weights.pull(generator.state_dict(), check=True) == 1
    assert command("export", "test", "policy", tmp_path / "file").returncode == 0
    keys = list(trained.state_dict())
    assert list(weights.view()) == keys and safetensors.torch.load_file(tmp_path / "file").keys() == set(keys)


@LOADS
@pytest.mark.parametrize("built_in_it", [True, False])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_model_is_built_on_one_side_of_inference_mode_and_loaded_on_the_other(
    weights, load, built_in_it, device
):
    def make():
        return nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 2))

    weights.publish(trained := make())
    with torch.inference_mode(built_in_it), torch.device(device):
        generator = make()
    with torch.inference_mode(not built_in_it):
        getattr(weights, load)(generator)
    with torch.inference_mode(built_in_it):
        assert_same_output(generator, trained)
    with torch.no_grad():
        assert_same_output(generator, trained)
    assert generator[1].weight.is_inference() == built_in_it


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_module(weights):
    trained, generator = (torch.jit.script(nn.Sequential(nn.Embedding(5, 3))) for _ in range(2))
    weights.publish(trained, dtype=torch.float64)
    weights.pull(generator)
    assert_same_output(generator, trained)
    assert weights.view()["0.weight"].dtype == torch.float64


def test_a_plan_notices_every_change_to_its_module(job):
    weights, model = (
        job.weights("planned"),
        torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)),
    )

    def check():
        for _ in range(2):
            weights.publish(model)
            view = {key: torch.as_tensor(value.copy()) for key, value in weights.view().items()}
            torch.testing.assert_close(view, dict(model.state_dict()))

    for change in (
        lambda: None,
        lambda: setattr(model[0], "weight", torch.nn.Parameter(torch.ones(2, 2))),
        lambda: setattr(model[0], "bias", None),
        lambda: model.double(),
        lambda: model.__setitem__(0, torch.nn.Linear(3, 3)),
        lambda: model.append(torch.nn.Linear(1, 1)),
        lambda: model[0].register_buffer("cache", torch.ones(2)),
        lambda: model[0].register_buffer("cache", torch.ones(2), persistent=False),
        lambda: torch.nn.utils.parametrizations.weight_norm(model[2]),
        lambda: model[1].register_state_dict_post_hook(
            lambda _, state, *rest: state.update(more=torch.ones(1))
        ),
    ):
        change()
        check()


def test_a_plan_saves_the_state_dict_and_keeps_nothing_alive(job, monkeypatch):
    weights, model = job.weights("planned"), torch.nn.Linear(2, 2)
    weights.publish(model)
    old = weakref.ref(model.weight)
    model.weight = torch.nn.Parameter(torch.zeros(2, 2))
    monkeypatch.setattr(
        torch.nn.Linear, "_state_dict_hooks", property(pytest.fail), raising=False
    )  # state_dict() reads it
    weights.pull(model)
    assert old() is None and model.weight.all()
    gone = weakref.ref(model)
    del model
    assert gone() is None


def test_a_known_module_is_still_checked_at_each_pull(job):
    def make():
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
        model.register_buffer("angles", torch.rand(3), persistent=False)
        return model

    source, target, weights = make(), make(), job.weights("policy")
    weights.publish(source), weights.pull(target)
    for change in (
        lambda: target[0].to("meta"),
        lambda: setattr(target, "angles", target.angles.to("meta")),
        lambda: setattr(target[1], "bias", torch.nn.Parameter(torch.zeros(3))),
        lambda: target.__setitem__(1, torch.nn.Linear(3, 3)),
    ):
        change()
        weights.pull(target)
        assert all(map(torch.equal, source.parameters(), target.parameters())) and not target.angles.is_meta
    target.append(torch.nn.Linear(3, 3))
    with pytest.raises(rlshm.SchemaError, match="no field 2"):
        weights.pull(target)


@LOADS
@pytest.mark.parametrize("hook", ["pre", "post"])
def test_load_hooks_run_as_in_load_state_dict(weights, load, hook):
    def transpose(module, state, prefix, *_):
        state[prefix + "weight"] = state[prefix + "weight"].t()

    def cache(module, _):
        module.doubled = 2 * module.weight.detach()

    source, ours, theirs = (nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)) for _ in range(3))
    weights.publish(source)
    getattr(weights, load)(ours)  # so that its walk is remembered
    for layer, _ in ours, theirs:
        layer.doubled = torch.zeros(3, 3)
        getattr(layer, f"register_load_state_dict_{hook}_hook")(transpose if hook == "pre" else cache)
    for _ in range(2):
        theirs.load_state_dict(source.state_dict())
        getattr(weights, load)(ours)
        assert torch.equal(ours[0].weight, theirs[0].weight) and torch.equal(
            ours[0].doubled, theirs[0].doubled
        )
        assert torch.equal(weights.view()["0.weight"], source[0].weight)


@pytest.mark.parametrize("owner", ["instance", "class"])
def test_a_method_that_is_patched_between_publishes_counts(weights, owner):
    module = type("Layer", (nn.Linear,), {})(2, 2)
    weights.publish(module)

    def save(*arguments):
        arguments[-3].update(weight=torch.zeros(2, 2), bias=torch.ones(2))

    (module if owner == "instance" else type(module))._save_to_state_dict = save
    weights.publish(module)
    assert not weights.view()["weight"].any()


def test_an_expanded_parameter_is_refused_as_a_target(weights):
    weights.publish(module := nn.Linear(2, 2))
    module.weight.data = torch.zeros(2).expand(2, 2)
    with pytest.raises(rlshm.SchemaError, match="weight is expanded"):
        weights.pull(module)
