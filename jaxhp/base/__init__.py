"""What everything else stands on: settings, files, processes, errors and messages."""
