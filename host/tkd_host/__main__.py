import sys

from tkd_host.cli import main

sys.exit(main())
