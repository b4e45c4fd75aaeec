/* A SPANK plugin that stands in for pyxis. At the same moment as that, it gives a task the image's PYTHONPATH and
 * another mount namespace. The folder that IMAGE_LACKS names is empty there. */
#define _GNU_SOURCE
#include <sched.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/mount.h>

#include <slurm/spank.h>

SPANK_PLUGIN(container, 1)

int slurm_spank_task_init(spank_t spank, int count, char **arguments)
{
	char folder[4096];

	if (spank_getenv(spank, "IMAGE_LACKS", folder, sizeof(folder)) != ESPANK_SUCCESS)
		return 0;
	return unshare(CLONE_NEWNS) || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) ||
	       mount("empty", folder, "tmpfs", MS_RDONLY, NULL) || spank_setenv(spank, "PYTHONPATH", "/image", 1);
}
