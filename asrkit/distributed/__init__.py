"""Distributed jobs: launch, rendezvous, collectives, pre-emption signals and the watchdog."""
