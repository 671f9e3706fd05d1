"""Local and S3 locations, the writer's lease, and folders of parts with a manifest."""
