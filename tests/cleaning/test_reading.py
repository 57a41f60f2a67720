import numpy as np
import pytest
from coded_faces import records_of
from helpers import write

from facenoise import UserError
from facenoise.cleaning.reading import read_audit


def test_the_tables_come_as_typed_columns(audited):
    audit = read_audit(audited / "audit")
    samples, identities = audit.samples, audit.identities
    assert list(samples) == list(records_of(audited / "audit/samples.csv")[0])
    assert samples["id"].tolist() == list(range(audit.summary["images"]))
    assert (samples["verdict"] == "open").sum() == audit.summary["open"]
    assert samples["suggested_label"][samples["path"] == "007/0.jpg"].tolist() == ["=1+1"]
    assert samples["p_clean"] + samples["p_closed"] + samples["p_open"] == pytest.approx(1, abs=1e-3)
    assert identities["label"][identities["second_person"]].tolist() == ["p00"]
    assert identities["label"][np.isnan(identities["noise_rate"])].tolist() == ["lone"]
    assert audit.duplicates["original_path"].tolist() == ["p02/6.jpg"]


def test_tables_that_a_spreadsheet_saved_are_read_as_they_stand(editable):
    write(editable / "identities.csv", "\ufeffMy notes\r\n\r\nDrop;Label;Noise_Rate\r\nYES;007;0,25\r\n;;\r\n")
    write(editable / "duplicates.csv", "id,original_id\n")
    audit = read_audit(editable)
    row = {name: audit.identities[name].tolist() for name in ("label", "drop", "noise_rate", "images", "note")}
    assert row == {"label": ["007"], "drop": [True], "noise_rate": [0.25], "images": [0], "note": [""]}
    assert len(audit.duplicates["id"]) == 0


def test_another_folder_is_refused(tmp_path):
    with pytest.raises(UserError, match="has no audit"):
        read_audit(tmp_path)
