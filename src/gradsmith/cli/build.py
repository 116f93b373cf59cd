"""The command `gradsmith build`, which compiles the optional native part."""

import typer
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn


def command() -> None:
    """Compile the native part for the installed torch. It makes calls on small CPU tensors cheaper."""
    from gradsmith.tools.doctor import building

    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("")

        def tell(phase: str) -> None:
            progress.update(task, description=phase)
            if not console.is_terminal:
                console.print(phase)

        library = building.build(tell)
    typer.echo(f"The native part is ready, and new processes will use it: {library}")
