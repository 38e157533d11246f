from dp_lessons.cli import main

raise SystemExit(main())
