"""One function a command, joining the parts."""
