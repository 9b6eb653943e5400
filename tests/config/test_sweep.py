import pytest

from asrkit.config.sweep import job_folder, unnamed_keys
from asrkit.errors import UserError


def test_a_jobs_name_leaves_out_what_a_resume_may_change_unless_it_is_swept():
    unnamed = unnamed_keys(["run_dir=a", "trainer.devices=2", "trainer.max_steps=5,9", "seed=1"])
    job = ["run_dir=a", "trainer.devices=2", "trainer.max_steps=5", "++seed=1"]
    assert job_folder(job, unnamed) == "seed=1,trainer.max_steps=5"
    with pytest.raises(UserError, match="run_dir cannot be swept"):
        unnamed_keys(["run_dir=a,b"])


def test_names_that_must_be_shortened_or_changed_stay_distinct():
    values = ["a/b", "a_b", "é" * 300 + "1", "é" * 300 + "2"]
    names = {job_folder([f"data.train={value}"], ()) for value in values}
    assert len(names) == len(values)
    assert all("/" not in name and len(name.encode()) <= 255 for name in names)
