"""Types and protocols that cross folders."""
