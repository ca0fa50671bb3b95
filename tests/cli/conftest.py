from tests.cli.support import no_report_unless_requested, with_report  # noqa: F401
