import pytest

import pyhalgrad as phg
from apps import demo


@pytest.mark.parametrize(("alpha", "beta"), [(1.2, 0.7), (-0.5, 1.3)])
def test_the_demo_recovers_a_retouch_made_by_scipy(tmp_path, alpha, beta):
    found = demo.main([f"--alpha={alpha}", f"--beta={beta}", f"--out={tmp_path / 'out'}"])
    assert found == pytest.approx({"alpha": alpha, "beta": beta}, abs=1e-2)
    assert phg.imread(tmp_path / "out" / "demo.png").std() > 0.1
