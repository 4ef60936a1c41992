"""What is delivered beside the artifact: its report and its bundle."""
