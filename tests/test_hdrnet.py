import pytest

torch = pytest.importorskip("torch")

from apps import hdrnet  # noqa: E402


def test_both_slicers_give_the_network_the_same_gradients():
    torch.manual_seed(0)
    model, image = hdrnet.HDRNet(), torch.rand(2, 3, 33, 47)
    torch.nn.init.normal_(model.maps.weight, std=0.1)
    ours, theirs = (
        torch.autograd.grad(model(image, slicer).square().mean(), list(model.parameters()))
        for slicer in (hdrnet.slice_with_pyhalgrad, hdrnet.slice_with_grid_sample)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)


def test_the_network_learns_the_look_and_reports_both_step_times(tmp_path, capsys):
    found = hdrnet.main(["--steps", "80", "--size", "64", "--out", str(tmp_path)])
    assert found["after"] > found["before"] + 4
    assert (tmp_path / "hdrnet.png").exists()
    printed = capsys.readouterr().out
    assert "with bilateral_slice" in printed and "with grid_sample" in printed
