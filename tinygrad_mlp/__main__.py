"""Check the backprop of a training script, which is run up to its first update of the weights."""

import argparse
import json
import os
import sys
import traceback

from tinygrad_mlp.check.comparison import checked_rate
from tinygrad_mlp.check.script import check_script
from tinygrad_mlp.check.turn import CannotTell
from tinygrad_mlp.usercode.state import is_own_file

_STATUS = {"pass": 0, "fail": 1, "inconclusive": 2}


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m tinygrad_mlp",
        description=__doc__,
        epilog="Other arguments go to the script. Exit status: 0 pass, 1 fail, 2 could not tell.",
        allow_abbrev=False,
    )
    parser.add_argument("script", help="a Python file")
    parser.add_argument(
        "--loss", metavar="EXPRESSION", help="default: the variable that is named like a loss"
    )
    parser.add_argument("--lr", metavar="STEP", type=float, help="default: fitted to the update")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    options, others = parser.parse_known_args()
    try:
        compile(options.loss or "0", "--loss", "eval")
        checked_rate(options.lr)
        os.stat(options.script)
    except (SyntaxError, ValueError, OSError) as error:
        parser.error(str(error))
    os.environ["MPLBACKEND"] = "agg"  # no window is to wait for a click
    try:
        report = check_script(options.script, others, options.loss, options.lr)
    except CannotTell as obstacle:
        print(f"INCONCLUSIVE  {obstacle}")
        return 2
    except Exception as error:
        theirs = [frame for frame in traceback.extract_tb(error.__traceback__) if is_own_file(frame.filename)]
        print("INCONCLUSIVE  The script raised an error before its first update was checked:\n")
        print(*traceback.format_list(theirs), *traceback.format_exception_only(error), sep="", end="")
        return 2
    print(json.dumps(report.to_dict()) if options.json else report)
    return _STATUS[report.verdict]


if __name__ == "__main__":
    sys.exit(main())
