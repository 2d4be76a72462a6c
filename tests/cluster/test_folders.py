"""A web server and a bucket give the rows and the refusals that a disk gives."""

import pytest

from tests.servers import Server
from tests.sources import folders

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folders.write(folder := tmp_path_factory.mktemp("folders"), folders.FORMATS)
    return folder


@pytest.fixture(scope="module", params=["disk", "http", "s3"])
def store(request, written, tmp_path_factory):
    if request.param == "disk":
        yield written, {}
        return
    with Server(written, s3=request.param == "s3") as server:
        yield server.url().rstrip("/"), server.where(tmp_path_factory.mktemp("cache"))


@pytest.mark.parametrize("kind", folders.FORMATS)
def test_each_folder_gives_its_shards_or_a_refusal_whose_glob_works(store, kind):
    folders.check(kind, store[0], **store[1])


def test_each_folder_of_classes_gives_its_labels_or_a_refusal(store):
    folders.check_classes(store[0], **store[1])
