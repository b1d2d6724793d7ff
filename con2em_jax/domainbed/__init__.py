"""Takes the command line of DomainBed's `train` script, as of its commit b93c22a. docs/domainbed.md maps the two."""
