"""What happens at each tick of a timetable: a job runs, or a schedule emits its event."""
