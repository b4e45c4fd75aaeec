/* A SPANK plugin that runs the payload's task-prolog before each task, and gives the task the variables that it prints.
 *
 *   cc -shared -fPIC -o mfu-exporter.so slurm-plugin.c
 *   optional /usr/local/lib/slurm/mfu-exporter.so /shared/mfu-exporter/payload    (in plugstack.conf)
 *
 * Slurm ends a task whose TaskProlog is missing or fails, and waits for ever for one that hangs. Here the task goes on.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <slurm/spank.h>

SPANK_PLUGIN(mfu_exporter, 1)

#define PATIENCE_MS 5000

/* In a process group of its own, and with none of the task's input or output. Returns 0 if it cannot be started. */
static pid_t start(char *script, char **environment, int output)
{
	char *command[] = {"sh", script, NULL};
	posix_spawn_file_actions_t files;
	posix_spawnattr_t attributes;
	pid_t pid;

	posix_spawn_file_actions_init(&files);
	posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
	posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
	posix_spawn_file_actions_addopen(&files, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
	posix_spawnattr_init(&attributes);
	posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
	if (posix_spawn(&pid, "/bin/sh", &files, &attributes, command, environment))
		pid = 0;
	posix_spawnattr_destroy(&attributes);
	posix_spawn_file_actions_destroy(&files);
	return pid;
}

/* Returns whether the end came, in time and within the room. */
static int read_all(int input, char *text, size_t room)
{
	struct pollfd waiting = {.fd = input, .events = POLLIN};
	ssize_t count = 1;

	while (count > 0 && room > 1 && poll(&waiting, 1, PATIENCE_MS) > 0) {
		count = read(input, text, room - 1);
		if (count > 0) {
			text += count;
			room -= count;
		}
	}
	*text = '\0';
	return count == 0;
}

/* The lines are those of a TaskProlog, but what is printed goes to the task's standard error. */
static void obey(spank_t spank, char *text)
{
	for (char *end; (end = strchr(text, '\n')); text = end + 1) {
		*end = '\0';
		char *equals = strchr(text, '=');
		if (!strncmp(text, "print ", strlen("print "))) {
			dprintf(STDERR_FILENO, "%s\n", text + strlen("print "));
		} else if (!strncmp(text, "export ", strlen("export ")) && equals) {
			*equals = '\0';
			spank_setenv(spank, text + strlen("export "), equals + 1, 1);
		}
	}
}

/* Slurm calls this in the task's process, as the job's user. After pyxis's own call, that is in the container. */
int slurm_spank_task_init(spank_t spank, int count, char **arguments)
{
	static char script[PATH_MAX], text[65536];
	char **environment;
	int ends[2];

	if (count < 1 || spank_get_item(spank, S_JOB_ENV, &environment) != ESPANK_SUCCESS || pipe2(ends, O_CLOEXEC))
		return 0;
	snprintf(script, sizeof(script), "%s/task-prolog", arguments[0]);
	pid_t pid = start(script, environment, ends[1]);
	close(ends[1]);
	if (pid) {
		int has_ended = read_all(ends[0], text, sizeof(text));
		kill(-pid, SIGKILL);
		/* Or the task would inherit a child. One that is stuck in a file system may never die. */
		for (int waited = 0; waited < PATIENCE_MS / 5 && !waitpid(pid, NULL, WNOHANG); waited++)
			usleep(1000);
		if (has_ended)
			obey(spank, text);
	}
	close(ends[0]);
	return 0;
}
