"""What a graph's structure and constants say of its values, for every size of its inputs."""
