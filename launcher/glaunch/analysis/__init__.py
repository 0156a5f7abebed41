"""From profiler files to tables, findings and a report. A launch imports none of it."""
