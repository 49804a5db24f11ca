from circutils.running.cli import app

app(prog_name="circutils")
