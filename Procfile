redis: redis-server --bind 127.0.0.1 --port "${REDIS_PORT:-6379}" --requirepass "${REDIS_PASSWORD:?set it in .env}" --save "" --loglevel warning
writer: panoptes writer "${STUDY:-study}" --broker "redis://:$REDIS_PASSWORD@127.0.0.1:${REDIS_PORT:-6379}/0"
worker: panoptes worker --broker "redis://:$REDIS_PASSWORD@127.0.0.1:${REDIS_PORT:-6379}/0" $(printf -- '--provider=%s ' ${PROVIDERS:-sim})
flower: panoptes flower --broker "redis://:$REDIS_PASSWORD@127.0.0.1:${REDIS_PORT:-6379}/0" --port "${FLOWER_PORT:-5555}"
