"""The `yafsdp` command.

main.py is the entry point, and export.py and plan.py are the subcommands. The other modules belong to `yafsdp plan`:
models.py and hugging_face.py build the model, dry_run.py and fake_comm.py run one step of it on fake tensors, and
report.py presents the result.
"""
