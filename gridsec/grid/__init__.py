"""Networks and dynamic data: reading, built-in cases, topology and power flow."""
