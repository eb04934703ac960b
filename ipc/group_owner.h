#pragma once

#include "ipc/owner.h"

extern const owner group_owner;
