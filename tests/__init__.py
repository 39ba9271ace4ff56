from tests.support.sharing import share_cores

# Before any library reads its variables.
share_cores()
