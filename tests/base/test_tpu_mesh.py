"""Meshes on stand-ins for TPUs, arranged by JAX's real `mesh_utils`."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
from jax.sharding import AxisType

from jaxhp.base.config.layout import AXES, parse_mesh
from jaxhp.base.runtime.devices import make_mesh


@dataclass(frozen=True)
class Tpu:
    id: int
    slice_index: int
    coords: tuple
    core_on_chip: int = 0
    process_index: int = 0
    platform: str = "tpu"
    device_kind: str = "TPU v5 lite"


def tpus(slices, side):
    places = itertools.product(range(slices), range(side), range(side))
    return [Tpu(number, index, (x, y, 0)) for number, (index, y, x) in enumerate(places)]


def axes_across_slices(mesh):
    slices = np.vectorize(lambda device: device.slice_index)(mesh.devices)
    return {axis for dim, axis in enumerate(AXES) if np.ptp(slices, axis=dim).any()}


@pytest.mark.parametrize(
    ("slices", "side", "mesh", "across"),
    [
        (1, 4, "data=4,tensor=4", set()),
        (2, 2, "data=2,tensor=4", {"data"}),
        (2, 4, "data=2,fsdp=4,tensor=4", {"data"}),
        (4, 2, "data=2,pipe=2,tensor=4", {"data", "pipe"}),
        (3, 2, "data=2,pipe=3,tensor=2", {"pipe"}),
    ],
)
def test_only_outer_axes_cross_slices_and_tensor_joins_neighbours(capsys, slices, side, mesh, across):
    devices = tpus(slices, side)
    made = make_mesh(parse_mesh(mesh), devices)
    assert sorted(made.devices.flat, key=lambda device: device.id) == devices
    assert axes_across_slices(made) == across and set(made.axis_types) == {AxisType.Auto}
    for group in made.devices.reshape(-1, made.shape["tensor"]):
        coords = np.array([device.coords for device in group])
        assert np.prod(np.ptp(coords, axis=0) + 1) == len(group), "the group fills a box of the torus"
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("slices", "mesh", "warning"),
    [(2, "1x1x8", "spans TPU slices"), (1, "3x1x1", "order is a guess"), (2, "3x1x2", "order is a guess")],
)
def test_a_slow_or_guessed_order_is_said(capsys, slices, mesh, warning):
    shape = parse_mesh(mesh)
    assert len(set(make_mesh(shape, tpus(slices, 2)).devices.flat)) == shape.devices
    assert warning in capsys.readouterr().err
