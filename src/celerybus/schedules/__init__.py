"""Jobs: functions that run at each tick of a timetable."""
