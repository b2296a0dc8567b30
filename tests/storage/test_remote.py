"""Volumes in an object store and on a web server."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorstore
import zarr
from numpy.testing import assert_array_equal

from blockseg.errors import Damaged, DataError
from blockseg.storage import Location, check_destination, create_array, exists, open_array, open_volume, remove
from blockseg.storage.formats import nodes
from blockseg.storage.formats.nodes import open_node
from blockseg.storage.volumes.geometry import read_geometry
from tests.storage.conftest import Handler, guarded, refuse

DATA = np.random.default_rng(0).integers(0, 2**64, (7, 20, 26), dtype="uint64")
ALL = np.s_[:, :, :]


def filled(location):
    array = create_array(location, DATA.shape, DATA.dtype, (4, 8, 10))
    array[:] = DATA
    return array


@pytest.mark.scheduler
@pytest.mark.parametrize(("container", "driver"), [("a.n5", "n5"), ("a.zarr", "zarr"), ("v3.zarr", "zarr3")])
def test_life_of_a_dataset_in_a_bucket(bucket, container, driver):
    location = Location(f"{bucket}/{container}", "group/é data")
    if driver == "zarr3":
        open_node(Location(location.path)).write_json("zarr.json", {"zarr_format": 3, "node_type": "group"})
    check_destination(location, DATA.shape, DATA.dtype)
    assert not create_array(location.parent.child("é data2"), (4,), "uint8", (4,)).holds_data()
    array = filled(location)
    before = array.checksums(ALL)
    array.update_attrs({"maxId": 3})
    assert (array.holds_data(), array.checksums(ALL), open_array(location).attrs) == (True, before, {"maxId": 3})
    assert_array_equal(open_volume(Location(location.path)).read(np.s_[1:, 3:17, :]), DATA[1:, 3:17])

    other = tensorstore.open({"driver": driver, "kvstore": open_node(location).tensorstore_spec()}).result()
    assert_array_equal(other.T if driver == "n5" else other, DATA)

    array[:1, :1, :1] = np.zeros((1, 1, 1), "uint64")
    assert array.checksums(ALL) != before
    with pytest.raises(DataError, match="datasets: group/é data"):
        open_array(Location(location.path, "wrong"))
    with pytest.raises(DataError, match="is a group"):
        filled(location.parent)
    remove(location)
    assert not list(open_node(location).files())
    assert exists(location.parent.child("é data2"))


@pytest.mark.scheduler
def test_stamps_and_the_guard_in_a_bucket(bucket):
    array = filled(Location(f"{bucket}/a.zarr", "x"))
    before = array.stamp(ALL)
    with guarded(refuse), pytest.raises(PermissionError):
        array[:] = DATA + 1
    assert array.stamp(ALL) == before
    array[:] = DATA + 1
    assert array.stamp(ALL) != before


@pytest.mark.scheduler
def test_missing_bucket(s3):
    location = Location("s3://no-such-bucket/a.zarr", "x")
    with pytest.raises(DataError, match="bucket exists"):
        open_volume(location)
    with pytest.raises(DataError, match="bucket exists"):
        check_destination(location, DATA.shape, DATA.dtype)


@pytest.mark.scheduler
@pytest.mark.parametrize("credential", [{"AWS_SECRET_ACCESS_KEY": "wrong-secret"}, {"AWS_ACCESS_KEY_ID": "reader"}])
def test_refused_credentials_are_named_but_not_shown(s3, credential):
    code = f"from blockseg.storage import *; check_destination(Location('{s3}/a.zarr', 'x'), (1, 1, 1), 'u1')"
    result = subprocess.run([sys.executable, "-c", code], env=os.environ | credential, capture_output=True, text=True)
    assert "refused the credentials" in result.stderr
    assert "-secret" not in result.stderr + result.stdout


@pytest.mark.parametrize("name", ["a b.n5/x", "a.zarr/x", "v3.zarr/x"])
def test_reading_from_a_web_server(web, tmp_path, name):
    zarr.open_group(tmp_path / "v3.zarr", zarr_format=3)
    local = filled(Location.parse(tmp_path / name))
    array = open_array(Location.parse(f"{web.url}/{name.replace(' ', '%20')}"))
    assert_array_equal(array[2:, 5:, :], DATA[2:, 5:])
    assert list(array.stored_chunks()) == sorted(local.stored_chunks())
    before = array.checksums(ALL)
    local[:] = DATA + 1
    assert array.checksums(ALL) != before


@pytest.mark.parametrize("tagged", [False, True])
def test_stamps_on_a_web_server_hold_only_if_it_tags_its_files(web, tmp_path, tagged):
    filled(Location.parse(tmp_path / "a.n5/x"))
    array, web.tag = open_array(Location(f"{web.url}/a.n5", "x")), "a" * tagged
    before = array.stamp(ALL)
    assert (array.stamp(ALL) == before) == tagged
    web.tag = "b"
    assert array.stamp(ALL) != before


@pytest.mark.parametrize("name", ["a.n5/x", "v3.zarr/x"])
def test_damage_on_a_web_server(web, tmp_path, name):
    zarr.open_group(tmp_path / "v3.zarr", zarr_format=3)
    local = filled(Location.parse(tmp_path / name))
    local.update_attrs({"blockseg": {"finished": True, "written": [[0, 0, 0], DATA.shape]}})
    chunk = Path(local.name_of(np.s_[4:7, 8:16, :10]))
    for harm in (lambda: chunk.write_bytes(chunk.read_bytes()[:50]), chunk.unlink):
        harm()
        with pytest.raises(Damaged, match=f"{web.url}/{chunk.relative_to(tmp_path)}"):
            open_array(Location.parse(f"{web.url}/{name}"))[:]


def test_the_guard_stops_remote_writes_in_every_thread(web, tmp_path):
    filled(Location.parse(tmp_path / "a.n5/x"))
    with guarded(refuse), pytest.raises(PermissionError):
        open_array(Location(f"{web.url}/a.n5", "x"), writable=True)[:] = DATA


@pytest.mark.parametrize("name", ["a.n5/x", "v3.zarr/x"])
def test_an_outage_is_told_apart_from_other_faults(web, tmp_path, monkeypatch, name):
    monkeypatch.setattr(nodes, "RETRIES", {"max_retries": 1, "initial_delay": "1ms", "max_delay": "1ms"})
    zarr.open_group(tmp_path / "v3.zarr", zarr_format=3)
    filled(Location.parse(tmp_path / name))
    array = open_array(Location.parse(f"{web.url}/{name}"))
    for read in (lambda: array[:1, :1, :1], lambda: read_geometry(array), lambda: array.checksums(np.s_[:1, :1, :1])):
        web.faults[:] = [503, 503]
        with pytest.raises(ConnectionError, match="Check the address, the server") as caught:
            read()
        assert isinstance(caught.value, DataError)
    web.faults.append(403)
    with pytest.raises(DataError, match="refused") as caught:
        array[:1, :1, :1]
    assert not isinstance(caught.value, ConnectionError)


@pytest.mark.parametrize("name", ["a.n5/x", "a.zarr/x", "v3.zarr/x"])
def test_a_server_that_answers_403_for_what_is_absent(web, tmp_path, monkeypatch, name):
    send_error = Handler.send_error
    monkeypatch.setattr(Handler, "send_error", lambda self, *_: send_error(self, 403))
    zarr.open_group(tmp_path / "v3.zarr", zarr_format=3)
    filled(Location.parse(tmp_path / name))
    array = open_array(Location.parse(f"{web.url}/{name}"))
    assert_array_equal(array[:], DATA)
    read_geometry(array)
    with pytest.raises(DataError, match="refused the credentials, or the file does not exist"):
        open_array(Location.parse(f"{web.url}/{name}y"))


def test_passing_faults_are_retried_and_a_refusal_is_never_taken_for_an_absent_chunk(web, tmp_path):
    filled(Location.parse(tmp_path / "a.n5/x"))
    array = open_array(Location(f"{web.url}/a.n5", "x"))
    web.faults += [503, 500, 429]
    assert_array_equal(array[:], DATA)
    assert not web.faults
    web.faults.append(403)
    with pytest.raises(DataError, match=r"a\.n5/x/\d/\d/\d.*refused"):
        array[:]
    with pytest.raises(DataError, match="no dataset 'y'"):
        open_array(Location(f"{web.url}/a.n5", "y"))
