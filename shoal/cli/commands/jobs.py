import json
import time

import click

from shoal.cli import options
from shoal.cli.status import Status

JOBS_VERSION = 1
POLL_SECONDS = 0.5
CANCEL_SECONDS = 30.0


@click.group(invoke_without_command=True)
@options.any_cluster
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.pass_context
def command(ctx: click.Context, address: str | None, as_json: bool) -> None:
    """List the cluster's jobs, and the detached jobs of this machine."""
    from shoal.cli.job_list import job_list, print_jobs

    if ctx.invoked_subcommand:
        ctx.default_map = {ctx.invoked_subcommand: {"address": address}}
        return
    with job_list(address) as known:
        jobs = known.all()
    if as_json:
        document = {"version": JOBS_VERSION, "jobs": [job._asdict() for job in jobs]}
        click.echo(json.dumps(document, indent=2))
    elif jobs:
        print_jobs(jobs)
    else:
        click.echo("No jobs." if address else "No jobs here. For a cluster's, give --address.")


@command.command()
@click.argument("id")
@options.any_cluster
def watch(id: str, address: str | None) -> Status:
    """Show a job's progress until it ends. Ctrl-C ends only the watching.

    Exit status: 0 all done, 1 the job failed, was cancelled or is lost, 3 some items failed.
    """
    from shoal.api.opening import CLUSTER_WAIT_SECONDS
    from shoal.cli.job_list import is_local, job_list, print_jobs
    from shoal.cli.report import ProgressLine
    from shoal.cluster.protocol.job_status import JobState

    with job_list(None if is_local(id) else address, CLUSTER_WAIT_SECONDS) as known:
        job, began = known.get(id), time.monotonic()
        with ProgressLine() as line:
            while job.is_running:
                line.show(job, time.monotonic() - began)
                time.sleep(POLL_SECONDS)
                job = known.find(id) or job  # a head that has restarted has yet to hear of it
    print_jobs([job])
    if job.state != JobState.DONE:
        return Status.FAILED
    return Status.ITEMS_FAILED if job.failed else Status.DONE


@command.command()
@click.argument("id")
@options.any_cluster
def cancel(id: str, address: str | None) -> None:
    """Stop a job. Its finished rows are kept, and its command resumes it."""
    from shoal.cli.job_list import is_local, job_list, print_jobs

    with job_list(None if is_local(id) else address) as known:
        job, due = known.get(id), time.monotonic() + CANCEL_SECONDS
        known.cancel(id)
        while job.is_running and time.monotonic() < due:
            time.sleep(POLL_SECONDS)
            job = known.get(id)
    print_jobs([job])
