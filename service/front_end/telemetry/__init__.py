"""What a front end reports of its requests: metrics, traces and timing headers."""
