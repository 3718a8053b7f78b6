"""The `monai-triton-server` command. Heavy imports wait inside the commands."""

from monai_triton.cli import console
from monai_triton_server.cli import building, managing, running, serving

app = console.new_app("Turn MONAI networks and bundles into Triton models, and serve them.")
app.command()(building.init)
app.command()(building.catalogue)
app.command()(building.add)
app.command(hidden=True)(building.download)
app.command(hidden=True)(serving.cuda_pool)
app.command(hidden=True)(serving.triton_program)
app.command()(building.pack)
app.command()(building.doctor)
app.command("list")(managing.list_models)
app.command()(managing.remove)
app.command()(managing.restore)
app.command()(serving.serve)
app.command()(running.run)
app.command()(serving.demo)


def main() -> None:
    """The entry point."""
    console.run_app(app)
