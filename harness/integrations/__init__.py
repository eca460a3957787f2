"""Healing for a loop that the user keeps. These adapt it to the core, and heal nothing."""
