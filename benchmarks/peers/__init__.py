"""The programs that Panoptes is compared with. Each script runs in an environment of its own."""
