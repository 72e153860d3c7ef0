"""`fit` over many pairs: lists, folders, minibatches and Dask."""

import os
import signal
import tracemalloc

import numpy as np
import pytest
from scipy import ndimage, optimize
from skimage import data

import pyhalgrad as phg
from pyhalgrad import filters

PHOTO = data.astronaut()[::4, ::4] / np.float32(255)
SOURCES = [PHOTO[9 * i : 30 + 12 * i, 5 * i : 90 - 3 * i] for i in range(7)]
START = {"sigma": 1.0}


def blur(image, sigma):
    return ndimage.gaussian_filter(image, (sigma, sigma, 0), mode="nearest")


# No one sigma explains every pair, so a fit that left some out would end elsewhere.
TARGETS = [blur(image, 1.4 + 0.1 * i) for i, image in enumerate(SOURCES)]


def mean_loss(sigma):
    errors = (blur(x.astype(float), sigma) - y for x, y in zip(SOURCES, TARGETS, strict=True))
    return np.mean([np.mean(error**2) for error in errors])


BEST = optimize.minimize_scalar(mean_loss, bounds=(1, 3), options={"xatol": 1e-6}).x


@pytest.fixture
def folders(tmp_path):
    before, after = tmp_path / "my photos", tmp_path / "retouchées"
    for folder, images, suffix in ((before, SOURCES, "tif"), (after, TARGETS, "TIFF")):
        folder.mkdir()
        (folder / "notes.txt").write_text("not an image")
        for i, image in enumerate(images):
            phg.imwrite(folder / f"{i}.{suffix}", image)
    return before, after


@pytest.mark.parametrize(
    "options",
    [
        {"method": "lbfgs"},
        {"method": "lm"},
        {"method": "adam", "batch_size": 2, "steps": 600},
        {"method": "sgd", "batch_size": 3, "steps": 300},
    ],
)
def test_the_mean_loss_over_pairs_of_different_sizes_is_minimised(options):
    result = phg.fit(filters.gaussian_blur, SOURCES, TARGETS, START, **options)
    assert result.params["sigma"] == pytest.approx(BEST, abs=1e-2 if "steps" in options else 1e-3)
    assert result.loss == pytest.approx(mean_loss(result.params["sigma"]), rel=1e-4)


def test_folders_and_paths_give_what_arrays_do(folders):
    expected = phg.fit(filters.gaussian_blur, SOURCES, TARGETS, START)
    assert phg.fit(filters.gaussian_blur, *folders, START) == expected
    paths = sorted(map(str, folders[0].glob("*.tif")))
    assert phg.fit(filters.gaussian_blur, paths, TARGETS, START) == expected


def test_a_files_alpha_is_left_out(folders):
    expected = phg.fit(filters.gaussian_blur, *folders, START)
    phg.imwrite(folders[1] / "3.TIFF", np.dstack([TARGETS[3], np.ones_like(TARGETS[3][..., 0])]))
    assert phg.fit(filters.gaussian_blur, *folders, START) == expected


@pytest.mark.parametrize(
    ("spoil", "text"),
    [
        (lambda after: (after / "2.TIFF").unlink(), "2.tif has no image of the same name"),
        (lambda after: phg.imwrite(after / "9.png", PHOTO), "9.png has no image of the same name"),
        (lambda after: phg.imwrite(after / "2.png", PHOTO), "two images of one name"),
        (lambda after: phg.imwrite(after / "2.TIFF", PHOTO), "2.TIFF: 'target' has shape"),
        (lambda after: (after / "2.TIFF").write_bytes(b"II*"), "2.TIFF"),
        (lambda after: after.rename(after.with_name("gone")), "'target' must be a folder"),
    ],
)
def test_a_bad_folder_is_explained(folders, spoil, text):
    spoil(folders[1])
    with pytest.raises(ValueError, match=text):
        phg.fit(filters.gaussian_blur, *folders, START)


def test_lists_must_be_equally_long():
    with pytest.raises(ValueError, match="'inputs' has 7 examples and 'target' has 6"):
        phg.fit(filters.gaussian_blur, SOURCES, TARGETS[1:], START)


class Lazy:
    def __init__(self, images, count):
        self.images, self.count, self.asked = images, count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.asked.append(index)
        return self.images[index % len(self.images)].copy()


def test_each_pass_of_minibatches_visits_every_pair_once_in_a_seeded_order():
    def visits(seed):
        sources = Lazy(SOURCES, 7)
        options = {"method": "sgd", "learning_rate": 1, "batch_size": 3, "steps": 6, "seed": seed}
        phg.fit(filters.gaussian_blur, sources, TARGETS, START, **options)
        return sources.asked[1:8], sources.asked[8:15]

    first, second = visits(0)
    assert sorted(first) == sorted(second) == list(range(7)) and first != second
    assert visits(0) == (first, second) != visits(1)


def test_memory_does_not_grow_with_the_number_of_pairs():
    def peak(count):
        tracemalloc.start()
        phg.fit(filters.gaussian_blur, Lazy([PHOTO], count), Lazy([PHOTO], count), START, steps=1)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(2)
    assert peak(60) < peak(4) + 4 * PHOTO.nbytes


def test_dask_gives_the_single_process_result_also_when_a_worker_is_killed(folders):
    distributed = pytest.importorskip("distributed")
    runs = [{}, {"method": "lm"}, {"method": "adam", "batch_size": 4, "steps": 6}]
    expected = [phg.fit(filters.gaussian_blur, *folders, START, **options) for options in runs]
    settings = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    settings["host"] = "127.0.0.1"
    with distributed.LocalCluster(**settings) as cluster, distributed.Client(cluster) as client:
        for options, alone in zip(runs, expected, strict=True):
            assert (
                phg.fit(filters.gaussian_blur, *folders, START, client=client, **options) == alone
            )
        assert phg.fit(filters.gaussian_blur, SOURCES, TARGETS, START, client=client) == expected[0]
        victims = list(client.run(os.getpid).values())

        def kill(step, params, loss):
            if step in (1, 3):  # One after the other, so whichever holds shared data dies.
                os.kill(victims.pop(), signal.SIGKILL)

        result = phg.fit(filters.gaussian_blur, *folders, START, client=client, callback=kill)
    assert result == expected[0] and not victims
