"""The loading script for datasets 3.6 and, run as a program, the `seqtag` command."""

if __name__ == "__main__":
    import pathlib
    import sys

    # Outside the checkout, this file would shadow the installed package.
    if not pathlib.Path(__file__).with_suffix("").is_dir():
        del sys.path[0]

    from seqtag_dataset.cli.app import main

    main()
else:
    from seqtag_dataset.data.builder import SeqTagBuilder

    class SeqtagDataset(SeqTagBuilder):
        """datasets requires a builder class that is defined in the script itself."""
