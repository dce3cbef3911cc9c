"""A release's keys and fingerprints hold when the upgrade also changes models and renames handlers."""

from celerybus.store import tables
from tests.upgrade.invoices import after, before, work
from tests.upgrade.releases import Release
from tests.workflows.inline import inline

__all__ = ["inline"]


def test_nothing_is_sent_or_started_again_and_sleeping_runs_go_on(site, released_source, request):
    site.deploy(before, migrate=False)
    release = Release(site, released_source)
    release.call(work)
    worker = release.worker(concurrency=1)
    site.wait_until(lambda: len(site.notes("mail")) == 6 and site.states() == ["scheduled"] * 5)
    worker.kill()

    inline = request.getfixturevalue("inline")
    after(inline.bus)
    inline.bus.do_once()
    for subscriber in ("new_issue", "new_thank", "new_collect"):
        inline.replay(subscriber)
    assert sorted(site.effects()) == [f"charged {number}" for number in (1, 11, 12, 2, 99)]
    assert [run.status for run in site.rows(tables.runs.select())] == ["succeeded"] * 5
    assert len(site.notes("mail")) == 6
