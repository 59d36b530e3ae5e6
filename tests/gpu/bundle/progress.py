"""A pytest plug-in that logs each test as it starts and ends, in lines that run.py reads.

pytest prints failures only at its end, which a later hang would lose.
"""


def say(event, text):
    print(f"\n[bundle] {event} {text}", flush=True)


def pytest_runtest_logstart(nodeid):
    say("started", nodeid)


def pytest_runtest_logreport(report):
    if report.failed:
        crash = getattr(report.longrepr, "reprcrash", None)
        message = crash.message if crash else report.longreprtext.rpartition("\n")[2]
        say("failed", f"{report.nodeid}: {' '.join(message.split())}")
        print(report.longreprtext, flush=True)
    elif report.skipped:
        say("skipped", report.longrepr[2].removeprefix("Skipped: "))
    elif report.when == "call":
        say("passed", report.nodeid)


def pytest_collectreport(report):
    if not report.passed:
        pytest_runtest_logreport(report)
