"""What every layer uses: errors, units, tables, exit codes and safe output."""
