"""What these libraries warn of when they are imported. Their tests ignore all warnings but ours."""

IGNORED = ["ignore:Using `json`-module for json-handling:UserWarning"]
